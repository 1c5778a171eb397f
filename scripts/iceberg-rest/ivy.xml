<!-- What Iceberg's REST server needs beyond Spark's jars. The servlet is in the jar of iceberg-core's tests. -->
<ivy-module version="2.0" xmlns:m="http://ant.apache.org/ivy/maven">
  <info organisation="hydrofoil" module="iceberg-rest"/>
  <dependencies defaultconf="default->master">
    <dependency org="org.apache.iceberg" name="iceberg-core" rev="1.10.1">
      <artifact name="iceberg-core" type="jar"/>
      <artifact name="iceberg-core" type="test-jar" ext="jar" m:classifier="tests"/>
    </dependency>
    <dependency org="org.apache.iceberg" name="iceberg-api" rev="1.10.1"/>
    <dependency org="org.apache.iceberg" name="iceberg-bundled-guava" rev="1.10.1"/>
    <dependency org="org.apache.iceberg" name="iceberg-common" rev="1.10.1"/>
    <dependency org="com.github.ben-manes.caffeine" name="caffeine" rev="2.9.3"/>
    <dependency org="org.apache.httpcomponents.core5" name="httpcore5" rev="5.3.4"/>
  </dependencies>
</ivy-module>
