"""The revisions of the schema, in order. A released one never changes."""
