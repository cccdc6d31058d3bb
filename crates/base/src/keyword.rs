//! Closed sets of named values. Their discriminants travel on the wire, and are NCCL's where it has them.

/// A closed set of named values.
pub trait Keyword: Copy + 'static {
    const ALL: &'static [Self];

    fn name(self) -> &'static str;

    /// Finds a value by name, ignoring letter case and surrounding spaces.
    fn from_name(text: &str) -> Result<Self, String> {
        let found = Self::ALL.iter().find(|value| value.name().eq_ignore_ascii_case(text.trim()));
        found.copied().ok_or_else(|| {
            let names: Vec<_> = Self::ALL.iter().map(|value| value.name()).collect();
            format!("expected one of {}", names.join(", "))
        })
    }
}

macro_rules! keywords {
    ($(#[$meta:meta])* $name:ident { $($(#[$doc:meta])* $variant:ident = $text:literal,)* }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[repr(u8)]
        pub enum $name { $($(#[$doc])* $variant,)* }

        impl $crate::Keyword for $name {
            const ALL: &'static [Self] = &[$(Self::$variant,)*];

            #[inline]
            fn name(self) -> &'static str {
                match self { $(Self::$variant => $text,)* }
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad($crate::Keyword::name(*self))
            }
        }
    };
}
pub(crate) use keywords;
