//! What a check for the doctor reports.

use std::{cmp::Reverse, fmt::Display};

use weft_proto::v1::{self, Severity};

/// One value of an enum that [`findings!`](crate::findings!) defines.
#[derive(Clone, Copy)]
pub struct FindingKind {
    pub id: &'static str,
    pub severity: Severity,
    pub fix: &'static str,
    /// For the manual.
    pub meaning: &'static str,
}

/// Defines an enum of findings. Each row has its meaning as a comment, its id, its severity and its fix.
#[macro_export]
macro_rules! findings {
    ($vis:vis enum $type:ident { $($(#[doc = $meaning:literal])+ $variant:ident = $id:literal, $severity:ident, $fix:literal;)+ }) => {
        #[derive(Clone, Copy)]
        $vis enum $type { $($(#[doc = $meaning])+ $variant,)+ }

        impl $type {
            $vis const ALL: &[$crate::findings::FindingKind] = &[$($crate::findings::FindingKind {
                id: $id,
                severity: $crate::events::Severity::$severity,
                fix: $fix,
                meaning: concat!($($meaning),+),
            }),+];
        }

        impl From<$type> for $crate::findings::FindingKind {
            fn from(kind: $type) -> Self {
                $type::ALL[kind as usize]
            }
        }
    };
}

#[derive(Default)]
pub struct Report(pub v1::DiagnoseResponse);

impl Report {
    pub fn find(
        &mut self,
        kind: impl Into<FindingKind>,
        subject: impl Display,
        message: impl Display,
    ) {
        let (subject, message) = (subject.to_string(), message.to_string());
        let FindingKind { id, severity, fix, .. } = kind.into();
        let (id, severity, fix) = (id.into(), severity.into(), fix.into());
        self.0.findings.push(v1::Finding { id, severity, subject, message, fix });
    }

    pub fn pass(&mut self, subject: impl Display, message: impl Display) {
        let (subject, message) = (subject.to_string(), message.to_string());
        self.0.passed.push(v1::PassedCheck { subject, message });
    }

    pub fn add(&mut self, other: &Self) {
        self.0.findings.extend_from_slice(&other.0.findings);
        self.0.passed.extend_from_slice(&other.0.passed);
    }

    /// Sorts the most severe findings first.
    pub fn finish(mut self) -> v1::DiagnoseResponse {
        self.0.findings.sort_by_key(|finding| Reverse(finding.severity));
        self.0
    }

    /// Each finding as its id and its subject.
    pub fn summary(&self) -> Vec<String> {
        let findings = self.0.findings.iter();
        findings.map(|it| format!("{} {}", it.id, it.subject).trim().to_owned()).collect()
    }
}
