//! Keeps results the same on a thread that flushes subnormals or rounds differently, as threads do
//! after `torch.set_flush_denormal` or loading a library built with `-ffast-math`.

/// Holds the default floating-point mode until dropped.
pub(crate) struct DefaultFloatMode {
    saved: register::ControlWord,
}

impl DefaultFloatMode {
    #[inline]
    pub(crate) fn enter() -> Self {
        let saved = register::read();
        if saved & register::UNWANTED != 0 {
            register::write(saved & !register::UNWANTED);
        }
        Self { saved }
    }
}

impl Drop for DefaultFloatMode {
    #[inline]
    fn drop(&mut self) {
        if self.saved & register::UNWANTED != 0 {
            register::write(self.saved);
        }
    }
}

#[cfg(target_arch = "x86_64")]
mod register {
    use std::arch::asm;

    pub(super) type ControlWord = u32;
    /// MXCSR's flush-to-zero, rounding and denormals-are-zero bits.
    pub(super) const UNWANTED: ControlWord = 0xe040;

    #[inline]
    pub(super) fn read() -> ControlWord {
        let mut word = 0;
        // SAFETY: stores four bytes into `word`.
        unsafe { asm!("stmxcsr [{}]", in(reg) &raw mut word, options(nostack, preserves_flags)) };
        word
    }

    pub(super) fn write(word: ControlWord) {
        // SAFETY: sets the mode that Rust assumes, or puts back the one that the caller had.
        unsafe { asm!("ldmxcsr [{}]", in(reg) &raw const word, options(nostack)) };
    }
}

#[cfg(target_arch = "aarch64")]
mod register {
    use std::arch::asm;

    pub(super) type ControlWord = u64;
    /// FPCR's bits for another f16 format, default NaN, flush-to-zero, rounding and alternate handling.
    pub(super) const UNWANTED: ControlWord = 0x7c0_0003;

    #[inline]
    pub(super) fn read() -> ControlWord {
        let word;
        // SAFETY: only reads a register.
        unsafe { asm!("mrs {}, fpcr", out(reg) word, options(nostack, preserves_flags)) };
        word
    }

    pub(super) fn write(word: ControlWord) {
        // SAFETY: sets the mode that Rust assumes, or puts back the one that the caller had.
        unsafe { asm!("msr fpcr, {}", in(reg) word, options(nostack)) };
    }
}

/// Elsewhere the mode is left as it is.
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
mod register {
    pub(super) type ControlWord = u32;
    pub(super) const UNWANTED: ControlWord = 0;

    pub(super) fn read() -> ControlWord {
        0
    }

    pub(super) fn write(_: ControlWord) {}
}
