<!-- Hive's release archive, which has the schema scripts. Ivy's command line cannot name a classifier. -->
<ivy-module version="2.0" xmlns:m="http://ant.apache.org/ivy/maven">
  <info organisation="hydrofoil" module="metastore4"/>
  <dependencies>
    <dependency org="org.apache.hive" name="hive-standalone-metastore-server" rev="4.0.1" conf="default" transitive="false">
      <artifact name="hive-standalone-metastore-server" type="tar.gz" m:classifier="bin"/>
    </dependency>
  </dependencies>
</ivy-module>
