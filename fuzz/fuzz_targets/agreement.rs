//! Votes from peers during a shrink, mixed with their departures.
#![no_main]

use allring_control::agreement::{Agreement, Candidacy, Vote};
use allring_control::membership::Standing;
use allring_fuzz::decode_each;

const SIZE: usize = 5;
const RANK: usize = 1;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let own = Candidacy { id: 9, completed: [3, 0] };
    let mut agreement = Agreement::new(RANK, own, vec![Standing::Present; SIZE]);
    for (from, event) in decode_each::<(u8, Result<Vote, bool>)>(bytes) {
        let from = (RANK + 1 + usize::from(from) % (SIZE - 1)) % SIZE;
        let decided = agreement.outcome().cloned();
        match event {
            Ok(vote) => agreement.receive(from, vote),
            Err(true) => agreement.note_departure(from, Standing::Exited),
            Err(false) => agreement.note_departure(from, Standing::Silent),
        }
        assert!(decided.is_none() || decided.as_ref() == agreement.outcome());
        assert!(agreement.awaited().iter().all(|&rank| rank < SIZE));
        assert!(agreement.take_votes().iter().all(|&(to, _)| to < SIZE && to != RANK));
    }
});
