from hotdesk.frameworks.ray_serve.legacy._dag import InputNode
