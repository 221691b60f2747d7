from support.fixtures import no_pauses  # noqa: F401
