from hotdesk.frameworks.ray_serve._deployment import Application, Deployment

__all__ = ["Application", "Deployment"]
