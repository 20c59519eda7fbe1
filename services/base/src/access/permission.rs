//! What a grant allows. Each call needs one permission.

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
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
        self.into()
    }
}
