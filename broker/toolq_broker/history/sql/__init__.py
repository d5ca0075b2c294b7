"""All that is said to the history's database. Nothing here speaks to Redis, or runs on an event loop but `Database`."""
