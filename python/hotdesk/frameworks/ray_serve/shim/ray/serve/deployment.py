from hotdesk.frameworks.ray_serve.api._deployment import Application, Deployment

__all__ = ["Application", "Deployment"]
