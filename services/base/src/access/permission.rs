//! What a grant allows. Each call needs one permission.

use std::fmt::{self, Display};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Permission {
    View,
    Resolve,
    Admit,
    Data,
    Admin,
}

impl Permission {
    pub const ALL: [Self; 5] = [Self::View, Self::Resolve, Self::Admit, Self::Data, Self::Admin];

    pub fn name(self) -> &'static str {
        match self {
            Self::View => "view",
            Self::Resolve => "resolve",
            Self::Admit => "admit",
            Self::Data => "data",
            Self::Admin => "admin",
        }
    }
}

impl Display for Permission {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
