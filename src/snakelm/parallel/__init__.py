"""The device mesh, and applying tensor, pipeline and data parallelism to a model."""
