//! The id as text, for channels that carry no binary.

use crate::Id;

pub(crate) fn encode(id: &Id) -> String {
    id.iter().map(|byte| format!("{byte:02x}")).collect()
}

pub(crate) fn decode(text: &str) -> Option<Id> {
    let byte = |index| u8::from_str_radix(text.get(index..index + 2)?, 16).ok();
    (0..text.len()).step_by(2).map(byte).collect::<Option<Vec<_>>>()?.try_into().ok()
}
