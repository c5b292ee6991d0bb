"""Code shared by BentoML's class API (`@bentoml.service`) and its legacy runners API."""
