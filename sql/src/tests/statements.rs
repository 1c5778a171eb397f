use super::*;

fn parse(sql: &str) -> Statement {
    Fixture::new().parse(sql).unwrap()
}

fn refusal(sql: &str) -> Error {
    Fixture::new().parse(sql).unwrap_err()
}

#[test]
fn a_materialized_view_takes_its_clauses_in_any_order() {
    let Statement::CreateMaterializedView(view) = parse(
        r#"create materialized view if not exists db.mv (a COMMENT "first", b) COMMENT 'c'
           REFRESH DEFERRED ASYNC START("2030-01-02 03:04:05") EVERY (INTERVAL 2 HOUR) ORDER BY (b, a)
           PROPERTIES ("k" = "v") DISTRIBUTED BY HASH(a) BUCKETS 4 PARTITION BY (a, date_trunc('day', b))
           AS SELECT /*+ SET_VAR(query_timeout = 5, time_zone = 'UTC') */ 1, 2 ; -- done"#,
    ) else {
        panic!()
    };
    assert!(view.if_not_exists && view.deferred);
    assert_eq!(view.name, ["db", "mv"]);
    assert_eq!(view.columns[0], ColumnAlias { name: "a".into(), comment: Some("first".into()) });
    assert_eq!(view.partition_by, ["a", "date_trunc('day', b)"]);
    assert_eq!((view.hash_by.concat(), view.buckets, view.order_by.concat()), ("a".into(), Some(4), "ba".into()));
    assert_eq!(view.schedule, Schedule::Every { start: "2030-01-02T03:04:05".parse().ok(), seconds: 7200 });
    assert_eq!(view.properties["k"], "v");
    assert!(view.query.text().starts_with("SELECT /*+") && view.query.text().ends_with("1, 2"));
    assert_eq!(view.query.hints(), [("query_timeout".into(), "5".into()), ("time_zone".into(), "UTC".into())]);
}

#[test]
fn views_are_altered_and_refreshed() {
    let change = |text: &str| match parse(&format!("ALTER MATERIALIZED VIEW m {text}")) {
        Statement::AlterMaterializedView { change, .. } => format!("{change:?}"),
        _ => panic!(),
    };
    assert_eq!(change("REFRESH ASYNC CRON '0 * * * *'"), r#"Schedule(Cron("0 * * * *"))"#);
    assert_eq!(change("REFRESH ASYNC"), "Schedule(OnChange)");
    assert_eq!(change("RENAME n"), r#"Rename("n")"#);
    assert_eq!(change("INACTIVE"), "Active(false)");

    let Statement::RefreshMaterializedView(refresh) =
        parse("REFRESH MATERIALIZED VIEW m PARTITION (('a', 'b')) FORCE WITH SYNC MODE")
    else {
        panic!()
    };
    assert!(refresh.force && refresh.wait);
    assert_eq!(refresh.partitions, PartitionChoice::List(vec![vec!["a".into(), "b".into()]]));
}

#[test]
fn set_takes_the_lists_that_drivers_send() {
    let sql = "set autocommit=ON, sql_mode=CONCAT(@@sql_mode,',X'), NAMES utf8mb4, @@GLOBAL.a = DEFAULT, @U := NULL, \
               SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED";
    let Statement::Set(assignments) = parse(sql) else { panic!() };
    let shown: Vec<_> =
        assignments.iter().map(|set| format!("{:?} {} {:?}", set.scope, set.variable, set.value)).collect();
    let expected = [
        r#"Session autocommit Word("ON")"#,
        r#"Session sql_mode Computed(Query("SELECT CONCAT(@@sql_mode,',X')"))"#,
        r#"Session character_set_client Word("utf8mb4")"#,
        r#"Session character_set_connection Word("utf8mb4")"#,
        r#"Session character_set_results Word("utf8mb4")"#,
        "Global a Default",
        r#"User u Computed(Query("SELECT NULL"))"#,
        r#"Session transaction_isolation Word("READ-COMMITTED")"#,
    ];
    assert_eq!(shown, expected);
}

#[test]
fn show_names_its_subject_and_filter() {
    let Statement::Show(show) = parse("SHOW FULL COLUMNS FROM t IN c.d WHERE Field = 'a'") else { panic!() };
    assert!(matches!(show.subject, ShowSubject::Columns { table, full: true } if table == ["c", "d", "t"]));
    assert!(matches!(show.filter, Some(ShowFilter::Where(text)) if text == "Field = 'a'"));
}

#[test]
fn other_statements_are_refused_by_name() {
    let statements = [
        ("replace into t values (1)", "REPLACE"),
        ("CREATE TEMPORARY FUNCTION f(INT)", "CREATE TEMPORARY FUNCTION"),
        ("DROP FUNCTION f", "DROP FUNCTION"),
        ("SHOW BACKUP", "SHOW BACKUP"),
        ("ALTER MATERIALIZED VIEW m ADD COLUMN c AS 1", "ADD COLUMN"),
    ];
    for (sql, name) in statements {
        let error = refusal(sql);
        assert!(error.kind == ErrorKind::Unsupported && error.message.contains(name), "{error}");
    }
}

#[test]
fn a_syntax_error_has_a_place_and_no_secret() {
    assert_eq!(refusal("SELECT 'é',\n  (1 FROM t").message, "syntax error at line 2, column 6: expected )");
    assert!(refusal("SELECT 1; SELECT 2").message.contains("one statement at a time"));
    let mistakes = [
        "CREATE EXTERNAL CATALOG c PROPERTIES ('key' = hunter2)",
        "CREATE EXTERNAL CATALOG c PROPERTIES ('key' 'hunter2')",
        "CREATE EXTERNAL CATALOG c PROPERTIES ('key' = 'hunter2)",
        "ALTER USER root IDENTIFIED 'hunter2'",
        "SET PASSWORD = hunter2",
        "SET PASWORD = ('x' 'hunter2')",
    ];
    for sql in mistakes {
        let error = refusal(sql);
        assert!(error.kind == ErrorKind::Syntax && !error.message.contains("hunter2"), "{error}");
    }
    let statement = parse("ALTER USER 'root'@'%' IDENTIFIED BY 'hunter2'");
    assert!(!format!("{statement:?}").contains("hunter2"));
    assert!(
        matches!(statement, Statement::SetPassword { user: Some(user), password } if user == "root" && password == "hunter2")
    );
}

#[test]
fn a_script_splits_outside_quotes_and_comments() {
    let variables = Fixture::new().variables;
    assert_eq!(
        split_statements("SELECT ';\\';' ; -- a;\n;SELECT `;`;SELECT 'a;", &variables),
        (vec!["SELECT ';\\';'", "SELECT `;`"], "SELECT 'a;")
    );
    assert_eq!(split_statements("SELECT 1; /* ; */ ", &variables), (vec!["SELECT 1"], ""));
}

#[test]
fn no_prefix_of_a_statement_panics() {
    let fixture = Fixture::new();
    let statements = [
        r#"WITH é AS (SELECT /*+ SET_VAR(a='\'') */ x'00', @'v', .5e-3, "b""", n[1].c FROM t) SELECT sum(n) OVER (ORDER BY 1), * FROM é"#,
        "CREATE MATERIALIZED VIEW m PARTITION BY (a) REFRESH ASYNC EVERY (INTERVAL 1 DAY) AS VALUES (1)",
        "SET @a = 1 + (2), @@b.c = 'd'",
    ];
    for sql in statements {
        let outcomes = sql.char_indices().map(|(end, _)| match fixture.parse(&sql[..end])? {
            Statement::Query(query) => fixture.bind_query(&query, true).map(drop),
            _ => Ok(()),
        });
        assert!(outcomes.filter_map(Result::err).all(|error| error.kind != ErrorKind::Internal));
    }
}
