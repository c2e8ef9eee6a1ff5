"""The SQL catalogue, which is the only record of what a store contains."""
