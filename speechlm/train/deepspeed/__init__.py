"""The only package that imports DeepSpeed. internals.py alone goes past its public interface."""
