//! Types and operators, by their numbers.

use std::ffi::{c_int, c_void};

use allring::{DataType, Op, Scalar};
use allring_base::{Keyword, lock};

use crate::handle::{self, NcclComm, NcclHandle};
use crate::status::{NcclError, write_result};

/// NCCL's types are the first of ours, in the same order.
const TYPES: usize = 12;
const BUILT_IN: [Op; 5] = [Op::Sum, Op::Prod, Op::Max, Op::Min, Op::Avg];

const SCALAR_ON_DEVICE: c_int = 0;
const SCALAR_ON_HOST: c_int = 1;

#[inline(always)]
pub(crate) fn built_in_type(code: c_int) -> Option<DataType> {
    DataType::ALL[..TYPES].get(code as usize).copied()
}

#[inline(always)]
pub(crate) fn built_in_operator(code: c_int) -> Option<Op> {
    BUILT_IN.get(code as usize).copied()
}

pub(crate) fn data_type(code: c_int) -> Result<DataType, NcclError> {
    built_in_type(code).ok_or_else(|| NcclError::argument(format!("there is no type {code}")))
}

pub(crate) fn operator(nccl_comm: &NcclComm, code: c_int) -> Result<Op, NcclError> {
    let made = || lock(&nccl_comm.records).operators.get(&code).copied().map(Op::PreMulSum);
    built_in_operator(code).or_else(made).ok_or_else(|| unknown(code))
}

fn unknown(code: c_int) -> NcclError {
    NcclError::argument(format!("the communicator has no operator {code}"))
}

export! {
    fn ncclRedOpCreatePreMulSum(
        made: *mut c_int,
        element: *const c_void,
        code: c_int,
        residence: c_int,
        handle: NcclHandle,
    ) {
        let (nccl_comm, data_type) = (handle::find(handle)?, data_type(code)?);
        // SAFETY: the C caller vouches for the element.
        let scalar = unsafe {
            match residence {
                _ if element.is_null() => None,
                SCALAR_ON_DEVICE => Some(Scalar::on_device(data_type, element)),
                SCALAR_ON_HOST => Scalar::from_bytes(data_type, std::slice::from_raw_parts(element.cast(), data_type.size())),
                _ => return Err(NcclError::argument(format!("there is no residence {residence}"))),
            }
        };
        let scalar = scalar.ok_or_else(|| NcclError::argument("the scalar is null"))?;
        let mut records = lock(&nccl_comm.records);
        // A number is not used again until they have all been, so a destroyed operator is an error.
        let code = loop {
            records.operators_made = records.operators_made % (c_int::MAX - BUILT_IN.len() as c_int) + 1;
            let code = records.operators_made + BUILT_IN.len() as c_int - 1;
            if !records.operators.contains_key(&code) {
                break code;
            }
        };
        // SAFETY: the C caller vouches for the pointer.
        unsafe { write_result(made, code) }.map(|()| _ = records.operators.insert(code, scalar))
    }

    fn ncclRedOpDestroy(code: c_int, handle: NcclHandle) {
        let nccl_comm = handle::find(handle)?;
        lock(&nccl_comm.records).operators.remove(&code).map(drop).ok_or_else(|| unknown(code))
    }
}
