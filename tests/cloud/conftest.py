from support.buckets import bucket, no_real_cloud, s3, servers  # noqa: F401
from support.fixtures import disk, mount, no_pauses  # noqa: F401
