from hotdesk.frameworks.ray_serve._context import ReplicaContext

__all__ = ["ReplicaContext"]
