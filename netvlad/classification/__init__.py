"""Scene classification: SVMs on the descriptors that retrieval uses."""
