import_sample_factory = None
