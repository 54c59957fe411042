"""What a strategy is: the builder, its manifest, patches and migration rules. No I/O."""
