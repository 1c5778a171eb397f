//! Keeps the kernel in the table's own store. A checkpoint may name its sidecars by any URL: the kernel would fetch
//! one that looks presigned from wherever it points, and read any other from the same path in the table's store.

use std::sync::Arc;

use delta_kernel::schema::SchemaRef;
use delta_kernel::{
    Engine, EngineData, EvaluationHandler, FileDataReadResultIterator, FileMeta, FileSize, JsonHandler, KernelError,
    KernelResult, KernelResultIteratorStatic, ParquetFooter, ParquetHandler, PredicateRef, StorageHandler,
};
use url::{Position, Url};

use crate::store::Location;

pub struct Confined {
    evaluation: Arc<dyn EvaluationHandler>,
    storage: Arc<dyn StorageHandler>,
    json: Arc<dyn JsonHandler>,
    parquet: Arc<dyn ParquetHandler>,
}

/// Sidecars are the only files that the log names and the kernel opens, and they are always Parquet.
struct ConfinedParquet {
    inner: Arc<dyn ParquetHandler>,
    root: Url,
}

impl Confined {
    pub fn new(engine: &dyn Engine, root: Url) -> Self {
        Self {
            evaluation: engine.evaluation_handler(),
            storage: engine.storage_handler(),
            json: engine.json_handler(),
            parquet: Arc::new(ConfinedParquet { inner: engine.parquet_handler(), root }),
        }
    }
}

impl Engine for Confined {
    fn evaluation_handler(&self) -> Arc<dyn EvaluationHandler> {
        self.evaluation.clone()
    }

    fn storage_handler(&self) -> Arc<dyn StorageHandler> {
        self.storage.clone()
    }

    fn json_handler(&self) -> Arc<dyn JsonHandler> {
        self.json.clone()
    }

    fn parquet_handler(&self) -> Arc<dyn ParquetHandler> {
        self.parquet.clone()
    }
}

impl ConfinedParquet {
    fn admit(&self, file: &FileMeta) -> KernelResult<()> {
        let store = |url: &Url| Location::parse(&format!("{}/", &url[..Position::BeforePath])).ok();
        if store(&file.location).is_some_and(|found| Some(found) == store(&self.root)) {
            return Ok(());
        }
        // The rest of the URL may hold a signature.
        let (scheme, host) = (file.location.scheme(), file.location.host_str().unwrap_or_default());
        Err(KernelError::unsupported(format!("a checkpoint's sidecar outside the table's store, at {scheme}://{host}")))
    }
}

impl ParquetHandler for ConfinedParquet {
    fn read_parquet_files(
        &self,
        files: &[FileMeta],
        physical_schema: SchemaRef,
        predicate: Option<PredicateRef>,
    ) -> KernelResult<FileDataReadResultIterator> {
        files.iter().try_for_each(|file| self.admit(file))?;
        self.inner.read_parquet_files(files, physical_schema, predicate)
    }

    fn read_parquet_footer(&self, file: &FileMeta) -> KernelResult<ParquetFooter> {
        self.admit(file)?;
        self.inner.read_parquet_footer(file)
    }

    fn write_parquet_file(&self, _: Url, _: KernelResultIteratorStatic<Box<dyn EngineData>>) -> KernelResult<FileSize> {
        Err(KernelError::unsupported("writing to a lake table"))
    }
}
