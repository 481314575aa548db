"""What a run is told to do: the schema, presets, and the files that users write."""
