from hotdesk.frameworks.ray_serve._batch import batch

__all__ = ["batch"]
