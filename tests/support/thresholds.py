"""Sizes and counts that a test lowers, so that little data takes the path of much data."""

from support.failpoints import locate

_THRESHOLDS = {
    "array_block_bytes": "state.sources:BLOCK_BYTES",
    "worker_slice_bytes": "state.workers:SLICE_BYTES",
    "one_pass_load_bytes": "state.restore:_HELD_BYTES",
    "read_batch_bytes": "formats.bundle.reader:_BATCH_BYTES",
    "tensor_block_bytes": "codec.blocks:BLOCK",
    "copy_chunk_bytes": "catalog.copy:_CHUNK",
    "record_block_bytes": "records.streams:BLOCK",
    "record_span_bytes": "records.scanner:_SPAN",
    "shuffle_window_bytes": "records.order:WINDOW_BYTES",
    "example_piece": "records.examples:_PIECE",
    "progress_bar_bytes": "cli.progress_bar:WORTHWHILE_SIZE",
    "speed_test_bytes": "commands.doctor:SPEED_TEST_BYTES",
    "files_asked_about": "commands.doctor.holders:MOST_FILES",
    "folders_searched_by_ls": "commands.ls:MOST_FOLDERS",
    "folders_searched_by_doctor": "commands.doctor.resume_point:MOST_FOLDERS",
    "names_searched_by_doctor": "commands.doctor.resume_point:MOST_IN_A_FOLDER",
    "small_file_bytes": "protection.hooks.open.rewrites:SMALL",
    "bucket_retries": "storage.bucket.client:RETRIES",
}


def set_thresholds(monkeypatch=None, **values):
    """A child process may leave `monkeypatch` out."""
    for key, value in values.items():
        owner, name = locate(_THRESHOLDS[key])
        assert hasattr(owner, name), key
        (monkeypatch.setattr if monkeypatch else setattr)(owner, name, value)


def threshold(name):
    return getattr(*locate(_THRESHOLDS[name]))
