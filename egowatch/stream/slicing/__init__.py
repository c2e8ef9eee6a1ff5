"""The watermark, deduplication and snapshot writing."""
