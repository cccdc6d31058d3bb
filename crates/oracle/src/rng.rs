//! SplitMix64. Any element of any rank's input can be drawn without drawing the ones before it.

pub struct Rng(u64);

const GAMMA: u64 = 0x9e37_79b9_7f4a_7c15;

impl Rng {
    pub fn new(seed: u64) -> Self {
        Self(seed)
    }

    /// The `index`th value of the stream that starts from `seed`.
    #[inline]
    pub fn at(seed: u64, index: u64) -> u64 {
        let mut bits = seed.wrapping_add(GAMMA.wrapping_mul(index.wrapping_add(1)));
        bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        bits ^ bits >> 31
    }

    pub fn bits(&mut self) -> u64 {
        let bits = Self::at(self.0, 0);
        self.0 = self.0.wrapping_add(GAMMA);
        bits
    }

    pub fn below(&mut self, bound: usize) -> usize {
        (self.bits() % bound as u64) as usize
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }
}
