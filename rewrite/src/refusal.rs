//! Why a view cannot answer.

use datafusion::common::DataFusionError;

#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum Refusal {
    #[error("its definition has {0}, which is not matched")]
    ViewShape(&'static str),
    #[error("no part of the query joins its tables as it does")]
    Tables,
    #[error("a subquery, union or full join in it differs from the query's")]
    Structure,
    #[error("its outer or semi joins differ from the query's")]
    Joins,
    #[error("it stores no column that tells the padded rows of its outer join from the others")]
    PaddedRows,
    #[error("it also joins {0}, and no verified key shows that this neither drops nor repeats rows")]
    ExtraTable(String),
    #[error("it keeps only rows where {0}, and the query may need others")]
    Predicate(String),
    #[error("it does not store {0} for each row or group that the query needs")]
    MissingColumn(String),
    #[error("it is grouped, and the query needs rows or groups that it has merged")]
    Grouping,
    #[error("its grouping sets differ from the query's, and no stored column tells them apart")]
    Levels,
    #[error("{0} cannot be computed from the aggregates that it stores")]
    Aggregate(String),
    #[error("its HAVING dropped groups that the query may need")]
    Having,
    #[error("its windows were computed over, or have kept, other rows than the query's")]
    Window,
    #[error("its LIMIT dropped rows that the query may need")]
    Limit,
    #[error("it would spare too little of the tables; materialized_view_rewrite_mode = 'force' uses it")]
    Cost,
    #[error("a cheaper view, or one that matches more of the query, was chosen")]
    NotChosen,
    #[error("no plan could be built on it: {0}")]
    Unplannable(String),
}

impl Refusal {
    /// Of two attempts, the one that got further has the reason that helps.
    pub(crate) fn or_more_telling(self, other: Self) -> Self {
        let progress = |refusal: &Self| match refusal {
            Self::Tables => 0,
            Self::Structure | Self::Joins | Self::ExtraTable(_) => 1,
            Self::PaddedRows | Self::Predicate(_) | Self::Levels => 2,
            Self::Cost | Self::NotChosen => 4,
            _ => 3,
        };
        if progress(&other) > progress(&self) { other } else { self }
    }
}

impl From<DataFusionError> for Refusal {
    fn from(error: DataFusionError) -> Self {
        Self::Unplannable(error.message().into_owned())
    }
}
