from tests.formats.recordings import postgres_server, recorded_store, recordings_directory

__all__ = ["postgres_server", "recorded_store", "recordings_directory"]
