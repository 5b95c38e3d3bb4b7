"""A package, so that its stack is stopped when its tests are done."""
