use std::fs;

use super::*;

fn hdfs(pairs: &[(&str, &str)]) -> Result<Arc<Hdfs>> {
    let properties = crate::tests::properties(&[&[("hadoop.config.resources", "")], pairs].concat());
    let mut reader = PropertyReader::new(&properties);
    let hdfs = Hdfs::from_properties(&mut reader)?;
    reader.finish().map(|()| hdfs)
}

fn name_nodes(hdfs: &Hdfs, location: &str) -> Result<String> {
    Ok(hdfs.settings()?.name_nodes(&Location::parse(location)?)?.join(" "))
}

#[test]
fn a_location_names_a_host_a_name_service_or_the_default() {
    let hdfs = hdfs(&[
        ("fs.defaultFS", "hdfs://Pair/"),
        ("dfs.nameservices", "Pair, half,undefined"),
        ("dfs.ha.namenodes.Pair", "a, b"),
        ("dfs.namenode.rpc-address.Pair.a", "one:9000"),
        ("dfs.namenode.rpc-address.Pair.b", "two"),
        ("dfs.ha.namenodes.half", "a"),
    ])
    .unwrap();
    for location in ["hdfs://Pair/t", "hdfs://Pair:8020/t", "hdfs:///t", "HDFS:/t"] {
        assert_eq!(name_nodes(&hdfs, location).unwrap(), "one:9000 two:8020");
    }
    assert_eq!(name_nodes(&hdfs, "hdfs://host/t").unwrap(), "host:8020");
    assert_eq!(name_nodes(&hdfs, "hdfs://[::1]:9/t").unwrap(), "[::1]:9");
    let refusal = |location| name_nodes(&hdfs, location).unwrap_err().message;
    assert!(refusal("hdfs://half/t").contains("dfs.namenode.rpc-address.half.a"));
    assert!(refusal("hdfs://undefined/t").contains("dfs.ha.namenodes.undefined"));
    assert!(!refusal("hdfs://user:hunter2@host/t").contains("hunter2"));
}

#[test]
fn files_follow_hadoops_rules_and_properties_win() {
    let folder = tempfile::tempdir().unwrap();
    let write = |name: &str, body: &str| {
        let text = format!("<configuration xmlns:xi='http://www.w3.org/2001/XInclude'>{body}</configuration>");
        fs::write(folder.path().join(name), text).unwrap();
    };
    write(
        "core-site.xml",
        "<property><name>dfs.ha.namenodes.c</name><value>\n a,b,z\n</value><final>true</final></property>
         <property name='domain' value='example'/>
         <property name='dfs.namenode.rpc-address.c.a' value='overridden:1'/>
         <xi:include href='absent.xml'><xi:fallback/></xi:include>",
    );
    write("hdfs-site.xml", "<property name='dfs.ha.namenodes.c' value='a'/><xi:include href='nodes.xml'/>");
    write(
        "nodes.xml",
        "<property name='dfs.namenode.rpc-address.c.a' value='a.${domain}:1'/>
         <property name='dfs.namenode.rpc-address.c.b' value='overridden:2'/>
         <property name='dfs.namenode.rpc-address.c.z' value='${dfs.namenode.rpc-address.c.z}'/>",
    );
    let open = || {
        hdfs(&[("hadoop.config.resources", folder.path().to_str().unwrap()), ("dfs.namenode.rpc-address.c.b", "b:2")])
    };
    assert_eq!(
        name_nodes(&open().unwrap(), "hdfs://c/").unwrap(),
        "a.example:1 b:2 ${dfs.namenode.rpc-address.c.z}:8020"
    );
    for (body, cause) in
        [("<xi:include href='nodes.xml'/>", "64 files"), ("<xi:include href='x'/>", "no such"), ("<", "nodes.xml")]
    {
        write("nodes.xml", body);
        assert!(open().unwrap_err().message.contains(cause), "{body}");
    }
}

#[test]
fn the_longest_mount_point_wins() {
    let hdfs = hdfs(&[
        ("fs.viewfs.mounttable.v.link./data", "hdfs://a/x"),
        ("fs.viewfs.mounttable.v.link./data/hot/db", "hdfs://b/"),
        ("fs.viewfs.mounttable.v.link./local", "file:///etc"),
        ("fs.viewfs.mounttable.default.linkFallback", "hdfs://c/rest"),
        ("fs.viewfs.mounttable.merged.linkNfly../x", "hdfs://a/,hdfs://b/"),
    ])
    .unwrap();
    let resolve = |location| {
        let (target, inner) = hdfs.settings()?.resolve(&Location::parse(location)?)?;
        Ok::<_, Error>(format!("{} {}", target.map(|target| target.to_string()).unwrap_or_default(), inner.join(",")))
    };
    for (location, expected) in [
        ("viewfs://v/data", "hdfs://a/x hot"),
        ("viewfs://v/data/hot/db/t", "hdfs://b/t "),
        ("viewfs://v/data/hot/db2", "hdfs://a/x/hot/db2 "),
        ("viewfs://v/database", " "),
        ("viewfs:///t", "hdfs://c/rest/t "),
    ] {
        assert_eq!(resolve(location).unwrap(), expected);
    }
    assert!(resolve("viewfs://v/local/t").unwrap_err().message.contains("outside HDFS"));
    assert!(resolve("viewfs://merged/t").unwrap_err().message.contains("linkNfly"));
    assert!(resolve("viewfs://other/t").unwrap_err().message.contains("fs.viewfs.mounttable.other.link"));
}

#[tokio::test]
async fn a_folder_outside_the_mount_table_is_not_taken_for_empty() {
    let hdfs = hdfs(&[("fs.viewfs.mounttable.v.link./data", "hdfs://127.0.0.1/x")]).unwrap();
    let error = hdfs.tree(&Location::parse("viewfs://v/other/t").unwrap(), |_| false).await.err().unwrap();
    assert!(error.message.contains("viewfs://v/other/t: no mount point"), "{error}");
}

#[test]
fn tickets_go_only_to_name_nodes_of_the_settings() {
    let hdfs = hdfs(&[
        ("hadoop.security.authentication", "kerberos"),
        ("fs.defaultFS", "hdfs://main"),
        ("dfs.namenode.rpc-address.c", "second:9000"),
        ("fs.viewfs.mounttable.v.link./a", "hdfs://third:1/a"),
    ])
    .unwrap();
    let is_used = |location| hdfs.service(&Location::parse(location).unwrap()).is_ok();
    assert!(
        ["hdfs:///t", "hdfs://MAIN:8020/t", "hdfs://c/t", "hdfs://second:9000/t", "hdfs://third:1/t"]
            .into_iter()
            .all(is_used)
    );
    assert!(!["hdfs://main:1/t", "hdfs://second/t", "hdfs://other/t"].into_iter().any(is_used));
}

#[test]
fn cached_bytes_are_shared_only_by_one_reader_of_one_cluster() {
    let scope = |address, principal| {
        let login = [("hadoop.kerberos.principal", principal), ("hadoop.kerberos.keytab", "keys")];
        hdfs(&[login[0], login[1], ("dfs.namenode.rpc-address.c", address)]).unwrap().scope()
    };
    assert_eq!(scope("a:1", "ann"), scope("a:1", "ann"));
    assert_ne!(scope("a:1", "ann"), scope("b:1", "ann"));
    assert_ne!(scope("a:1", "ann"), scope("a:1", "bob"));
}

#[test]
fn settings_that_would_have_no_effect_are_refused() {
    for (key, value) in [
        ("hadoop.username", "someone else"),
        ("hadoop.kerberos.principal", "ann"),
        ("hadoop.security.authentication", "token"),
        ("dfs.client.use.datanode.hostname", "true"),
    ] {
        assert!(hdfs(&[(key, value)]).unwrap_err().message.contains(key));
    }
}
