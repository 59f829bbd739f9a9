"""SageMaker's training jobs. All that the launcher knows of AWS is in this package."""
