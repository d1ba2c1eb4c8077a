"""Sources as row blocks: passes, lazy maps, memory budgets and safe writes."""
