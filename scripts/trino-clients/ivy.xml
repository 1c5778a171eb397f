<!-- Each jar holds all that it needs. -->
<ivy-module version="2.0" xmlns:m="http://ant.apache.org/ivy/maven">
  <info organisation="hydrofoil" module="trino-clients"/>
  <dependencies>
    <dependency org="io.trino" name="trino-jdbc" rev="434"/>
    <dependency org="com.facebook.presto" name="presto-jdbc" rev="0.289"/>
    <dependency org="io.trino" name="trino-cli" rev="476">
      <artifact name="trino-cli" type="jar" m:classifier="executable"/>
    </dependency>
  </dependencies>
</ivy-module>
