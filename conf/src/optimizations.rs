//! The optimisations that `disabled_optimizations` can switch off. None changes an answer.

macro_rules! optimizations {
    ($($variant:ident = $name:literal,)*) => {
        #[derive(Debug, Clone, Copy, PartialEq, Eq)]
        pub enum Optimization {
            $($variant,)*
        }

        impl Optimization {
            pub const ALL: &[Self] = &[$(Self::$variant,)*];
            pub const NAMES: &[&str] = &[$($name,)*];
        }
    };
}

optimizations! {
    HashJoin = "hash_join",
    RuntimeFilters = "runtime_filters",
    Grouping = "grouping",
    GroupingOnCodes = "grouping_on_codes",
    StreamingGroups = "streaming_groups",
    Windows = "windows",
    RankLimits = "rank_limits",
    Sorting = "sorting",
    NarrowArithmetic = "narrow_arithmetic",
    JoinOrder = "join_order",
    BackwardFilters = "backward_filters",
    ImpliedFilters = "implied_filters",
    FiltersInScans = "filters_in_scans",
    SharedSubplans = "shared_subplans",
    MergedTotals = "merged_totals",
    DeterminedKeys = "determined_keys",
    AggregationBelowJoins = "aggregation_below_joins",
    RollupFromFinest = "rollup_from_finest",
    DistinctAsGroups = "distinct_as_groups",
    BranchFreeCases = "branch_free_cases",
    PackedFilters = "packed_filters",
    SmallPlans = "small_plans",
    PartitionPruning = "partition_pruning",
    BucketPruning = "bucket_pruning",
    ZoneMaps = "zone_maps",
    PrefixIndex = "prefix_index",
    BloomFilters = "bloom_filters",
    BitmapIndexes = "bitmap_indexes",
    ColocatedJoins = "colocated_joins",
    BroadcastJoins = "broadcast_joins",
    KeyRanges = "key_ranges",
}

/// Those that are on, which by default is all.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub struct Optimizations {
    disabled: u64,
}

impl Optimization {
    pub fn name(self) -> &'static str {
        Self::NAMES[self as usize]
    }
}

impl Optimizations {
    pub fn has(self, optimization: Optimization) -> bool {
        self.disabled & (1 << optimization as u32) == 0
    }

    pub fn without(self, optimization: Optimization) -> Self {
        Self { disabled: self.disabled | 1 << optimization as u32 }
    }

    /// `names` are separated by commas.
    pub(crate) fn all_but(names: &str) -> Self {
        let is_named = |optimization: &Optimization| names.split(',').any(|name| name == optimization.name());
        Optimization::ALL.iter().copied().filter(is_named).fold(Self::default(), Self::without)
    }
}
