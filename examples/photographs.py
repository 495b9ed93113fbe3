"""Images for the ResNet examples, with no download."""

import numpy as np
from sklearn.datasets import load_sample_images


def crops(random: np.random.Generator, count: int, size: int) -> np.ndarray:
    """Pieces of scikit-learn's two photographs, in turn, scaled as ImageNet's were."""
    photos = np.stack(load_sample_images().images)
    places = random.integers(np.array(photos.shape[1:3]) - size, size=(count, 2))
    pieces = [photos[i % 2, y : y + size, x : x + size] for i, (y, x) in enumerate(places)]
    scaled = (np.stack(pieces) / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    return scaled.astype("float32")
