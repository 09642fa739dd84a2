"""Changes made to an image on its way to the model: resizing, cropping and augmentation."""
