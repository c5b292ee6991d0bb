from hotdesk.frameworks.ray_serve.api._deployment import Application, Deployment
