from hotdesk.frameworks.ray_serve.api._batch import batch
