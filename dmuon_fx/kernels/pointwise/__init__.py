"""Generated passes over memory: elementwise rules, the clip's norms, and packing for the products."""
