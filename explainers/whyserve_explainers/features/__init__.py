"""Features of a layer (units and concepts): sampling their values, and their statistics and maps."""
