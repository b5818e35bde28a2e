"""From an image to local descriptors: CNNs, vision transformers, SIFT and dense SIFT."""
