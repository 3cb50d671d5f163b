"""The SQLite feature store: schema, reader, writer and erasure. It needs no image or ML library."""
