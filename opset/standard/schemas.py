"""The schema of any operator that ONNX defines, or that ONNX Runtime adds."""

import functools
from typing import Any

import onnx
from onnxruntime.capi import onnxruntime_pybind11_state

MICROSOFT = "com.microsoft"

_Schema = onnx.defs.OpSchema


def schema_of(op_type: str, opset: int, domain: str = "") -> _Schema | None:
    """Returns ONNX's schema, or else ORT's. `opset` is the model's version of the default domain.

    ORT also adds to the default domain: it runs LayerNormalization in opsets that lack it.
    """
    if domain == "" and onnx.defs.has(op_type, opset):
        return onnx.defs.get_schema(op_type, opset)
    return _added_by_ort(op_type, domain)


def has_cpu_kernel(op_type: str, domain: str) -> bool:
    return (domain, op_type) in _cpu_kernels()


@functools.cache
def _cpu_kernels() -> set[tuple[str, str]]:
    kernels = onnxruntime_pybind11_state.get_all_opkernel_def()
    return {(k.domain, k.op_name) for k in kernels if k.provider == "CPUExecutionProvider"}


@functools.cache
def _added_by_ort(op_type: str, domain: str) -> _Schema | None:
    """ORT gives each operator of its own only one version, and adds inputs to that."""
    own = _first_versions().get((domain, op_type))
    if own is None or own.deprecated:
        return None
    return _Schema(
        op_type,
        domain,
        own.since_version,
        inputs=list(map(_port, own.inputs)),
        outputs=list(map(_port, own.outputs)),
        type_constraints=[
            (each.type_param_str, each.allowed_type_strs, "") for each in own.type_constraints
        ],
        attributes=list(map(_attribute, own.attributes.values())),
    )


@functools.cache
def _first_versions() -> dict[tuple[str, str], Any]:
    schemas = onnxruntime_pybind11_state.get_all_operator_schema()
    return {(each.domain, each.name): each for each in schemas if each.since_version == 1}


def _port(port: Any) -> _Schema.FormalParameter:
    option = getattr(_Schema.FormalParameterOption, port.option.name)
    return _Schema.FormalParameter(
        port.name, port.typeStr, param_option=option, is_homogeneous=port.isHomogeneous
    )


def _attribute(attribute: Any) -> _Schema.Attribute:
    default = onnx.AttributeProto.FromString(attribute._default_value)
    if default.name:
        return _Schema.Attribute(attribute.name, default)
    kind = getattr(_Schema.AttrType, attribute.type.name)
    return _Schema.Attribute(attribute.name, kind, required=attribute.required)
