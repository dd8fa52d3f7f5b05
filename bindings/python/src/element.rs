//! The names of element types and reductions.

use chipfork::{ElementType, ReduceOp, Result};

use crate::error::invalid;

/// The type that NumPy and PyTorch call `dtype`.
pub(crate) fn element_named(dtype: &str) -> Option<ElementType> {
    Some(match dtype {
        "bool" => ElementType::BOOL,
        "int8" => ElementType::I8,
        "int16" => ElementType::I16,
        "int32" => ElementType::I32,
        "int64" => ElementType::I64,
        "uint8" => ElementType::U8,
        "uint16" => ElementType::U16,
        "uint32" => ElementType::U32,
        "uint64" => ElementType::U64,
        "float16" => ElementType::F16,
        "bfloat16" => ElementType::BF16,
        "float32" => ElementType::F32,
        "float64" => ElementType::F64,
        "complex64" => ElementType::COMPLEX64,
        "complex128" => ElementType::COMPLEX128,
        "float8_e4m3fn" => ElementType::F8E4M3,
        "float8_e5m2" => ElementType::F8E5M2,
        _ => return None,
    })
}

/// The names are those of PyTorch's `ReduceOp`, in lower case.
pub(crate) fn reduce_op(op: &str) -> Result<ReduceOp> {
    Ok(match op {
        "sum" => ReduceOp::Sum,
        "avg" => ReduceOp::Avg,
        "product" => ReduceOp::Product,
        "min" => ReduceOp::Min,
        "max" => ReduceOp::Max,
        "bit_and" => ReduceOp::BitAnd,
        "bit_or" => ReduceOp::BitOr,
        "bit_xor" => ReduceOp::BitXor,
        _ => {
            let names = "sum, avg, product, min, max, band, bor or bxor";
            return Err(invalid(format!("{op:?} is not {names}")));
        }
    })
}
