load = patch = unpatch = None
