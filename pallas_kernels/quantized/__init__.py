"""Weights of 8 and 4 bits, which `linear` and `fused_moe` take in place of arrays."""

from .weight import Quantized, Weight, dequantize, pack_int4, pack_mxfp4, pack_nvfp4, quantize

__all__ = ["Quantized", "Weight", "dequantize", "pack_int4", "pack_mxfp4", "pack_nvfp4", "quantize"]
