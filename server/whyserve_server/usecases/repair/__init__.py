"""RepairModel: a copy of a model that relies less on its shortcuts, with its accuracy by group."""
