from hotdesk.frameworks.ray_serve.legacy._dag import InputNode

__all__ = ["InputNode"]
