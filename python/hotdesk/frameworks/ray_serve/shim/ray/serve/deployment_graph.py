from hotdesk.frameworks.ray_serve._dag import InputNode

__all__ = ["InputNode"]
