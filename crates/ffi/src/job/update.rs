//! Remote atomics.

use std::ffi::c_int;

use libc::EINVAL;
use tollfree::job::Update;
use tollfree::mem::{Import, Region};

use super::calls::{completing, status};
use crate::arguments::{Out, given, store_result};
use crate::failure::{Result, refuse};

export!(tollfree_import_update, tollfree_region_update);

fn chosen(update: c_int, operand: u64, expected: u64) -> Result<Update> {
    Ok(match update {
        5 => Update::And(operand),
        6 => Update::Or(operand),
        7 => Update::Xor(operand),
        8 => Update::Add(operand),
        9 => Update::Swap(operand),
        10 => Update::CompareSwap(expected, operand),
        _ => return refuse(EINVAL, format!("update is {update}, which is none of the header's")),
    })
}

unsafe extern "C" fn tollfree_import_update(
    imported: Option<&Import>,
    offset: usize,
    update: c_int,
    operand: u64,
    expected: u64,
    old: Out<u64>,
) -> c_int {
    status(|| {
        let (imported, update) = (given(imported, "imported")?, chosen(update, operand, expected)?);
        completing(|| imported.update(offset, update)).map(|word| store_result(old, word))
    })
}

unsafe extern "C" fn tollfree_region_update(
    region: Option<&Region>,
    offset: usize,
    update: c_int,
    operand: u64,
    expected: u64,
    old: Out<u64>,
) -> c_int {
    status(|| {
        let word = given(region, "region")?.update(offset, chosen(update, operand, expected)?)?;
        store_result(old, word);
        Ok(())
    })
}
