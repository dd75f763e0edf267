"""One reader for each kind of routing file. docs/engines.md says what each engine writes."""
