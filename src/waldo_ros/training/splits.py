"""A data set's division into images for the scorers' networks and images for their calibration."""

from pathlib import Path
from typing import NamedTuple

from waldo_ros.config import Config
from waldo_ros.estimator import Estimator
from waldo_ros.evaluation.localization import create_dataset_estimator
from waldo_ros.io.bop import Image, list_images


class DatasetSplit(NamedTuple):
    estimator: Estimator  # for the data set's objects
    training_images: list[Image]
    calibration_images: list[Image]


def split_dataset(
    root: Path, config: Config, calibration_fraction: float, image_type: type[Image] = Image
) -> DatasetSplit:
    """The last `calibration_fraction` of the images are for calibration. All are converted to `image_type`."""
    images = [image_type(**vars(image)) for image in list_images(root)]
    training_count = int((1 - calibration_fraction) * len(images))
    return DatasetSplit(
        create_dataset_estimator(root, images, config), images[:training_count], images[training_count:]
    )
